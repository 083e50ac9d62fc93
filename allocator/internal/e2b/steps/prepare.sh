#!/bin/sh
# Gives an image what E2B's templates can count on. It follows account.sh, and installs nothing.
set -eu
mark=/etc/profile.d/00-paddock-build-path.sh
[ ! -e $mark ] || exit 0
mkdir -p /etc/profile.d /etc/sudoers.d /code /usr/local
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
# Changing the files as well would copy them all into this step's layer.
find /code /usr/local -type d -exec chmod a+rwx {} +
# A step's login shell would lose the PATH that the image and ENV have set.
cat >$mark <<'END'
PATH=${E2B_BUILD_PATH:-$PATH}
END
