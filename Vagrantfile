# A cluster of four Debian machines, from the package in dist/:
#
#   make dist && vagrant up
#   vagrant ssh server -c 'sudo -i'    # its login shell is pointed at the cluster
#
# This file is checked with `vagrant validate`. The machines have never been booted.

# The nodes need the join files that the server writes.
ENV["VAGRANT_NO_PARALLEL"] = "1"

# The machine of the class gpu has no GPU.
machines = {
  "server" => { role: "server", address: "192.168.56.10", memory: 2048 },
  "cpu-1"  => { role: "cpu",    address: "192.168.56.11", memory: 3072 },
  "cpu-2"  => { role: "cpu",    address: "192.168.56.12", memory: 3072 },
  "gpu-1"  => { role: "gpu",    address: "192.168.56.13", memory: 3072 },
}
server = machines["server"][:address]
nodes = machines.reject { |name, _| name == "server" }.map { |name, machine| "#{name}=#{machine[:address]}" }

Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: [".git/", "/bin/"]

  machines.each do |name, machine|
    config.vm.define name, primary: name == "server" do |guest|
      guest.vm.hostname = name
      guest.vm.network "private_network", ip: machine[:address]
      %w[virtualbox libvirt].each do |provider|
        guest.vm.provider provider do |vm|
          vm.cpus = 2
          vm.memory = machine[:memory]
        end
      end
      # It installs the programs and shares the store, and then runs deploy/provision.sh.
      guest.vm.provision "shell", path: "deploy/vagrant.sh", args: [name, machine[:role], machine[:address], server, *nodes]
    end
  end
end
