#!/bin/bash
# Turns a node's layers into an ext4 image, with /root/package.deb installed as in an image build.
#     make_disk.sh NODE_DIRECTORY LAYERS RANCHER_DIRECTORY IMAGE
# It must run in a mount namespace of its own.
set -euo pipefail

cd "$1"
mkdir root work
mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work,volatile" root
chroot root env -i PATH=/usr/sbin:/usr/bin dpkg -i /root/package.deb
cp -a "$3" root/var/lib/rancher
mke2fs -q -t ext4 -d root "$4" 4G
