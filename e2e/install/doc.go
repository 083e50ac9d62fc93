// Package install tests what an operator installs: machines in network namespaces with no route
// out, each set up by deploy/provision.sh and running what the units in deploy/systemd say.
package install
