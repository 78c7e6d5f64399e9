#!/bin/sh
# Makes systemd the guest's first process, with lab-init as one of its services.
mkdir -p /etc/systemd/system/multi-user.target.wants
cat >/etc/systemd/system/lab.service <<END
[Unit]
After=multi-user.target
[Service]
ExecStart=/usr/local/bin/lab-init
END
ln -s ../lab.service /etc/systemd/system/multi-user.target.wants/lab.service
ln -s /dev/null /etc/systemd/system/getty.target
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
exec /lib/systemd/systemd --unit=multi-user.target
