#!/bin/bash
# Boots systemd as PID 1 of a fresh set of namespaces, and returns when that node powers off.
# machine.py passes the settings in the environment. $DIR is the node's disk, and survives a power-off.
set -euo pipefail
umask 022

if [ $$ != 1 ]; then
  while read -r group; do echo $$ >"$group/cgroup.procs"; done <<<"$CGROUPS"
  # From here on the janitor can find us, so it need not wait any longer.
  exec {JANITOR}>&-
  exec nsenter --net="$NETNS" unshare --pid --fork --kill-child --mount --uts --ipc --cgroup bash "$0"
fi

root=$DIR/root
mkdir -p "$root" "$DIR/upper"
# Without `volatile`, each power-off would sync the host's whole file system. It wants a fresh work directory.
rm -rf "$DIR/work" && mkdir "$DIR/work"
mount -t overlay overlay -o "lowerdir=$LAYERS,upperdir=$DIR/upper,workdir=$DIR/work,volatile" "$root"
while IFS=: read -r source target; do
  mkdir -p "$source" "$root$target"
  mount --bind "$source" "$root$target"
done <<<"$BINDS"
mkdir -p "$root/.old"
mount -t tmpfs -o mode=755 tmpfs "$root/run"

# The host's kernel settings stay out of reach. kubelet insists on these values: it reads copies.
mount -t proc proc "$root/proc"
mount --bind "$root/proc/sys" "$root/proc/sys"
mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
mount -o remount,bind,ro "$root/proc/sys"
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp "$root/run/sysctl.XXXX")
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "$root/proc/sys/${setting%=*}"
done
# kubelet learns of a reboot from the boot id.
echo "$BOOT_ID" >"$root/run/boot_id"
mount --bind "$root/run/boot_id" "$root/proc/sys/kernel/random/boot_id"

mount -t sysfs -o ro sysfs "$root/sys"
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
else
  mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
  while IFS=: read -r _ controllers _; do
    target=$root/sys/fs/cgroup/${controllers#name=}
    case $controllers in
      "") mkdir "$target/unified" && mount -t cgroup2 cgroup2 "$target/unified" ;;
      name=*) mkdir "$target" && mount -t cgroup -o "none,$controllers" cgroup "$target" ;;
      *) mkdir "$target" && mount -t cgroup -o "$controllers" cgroup "$target" ;;
    esac
  done </proc/self/cgroup
fi

# A private /dev: the node sees none of the host's disks.
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
cp -a /dev/{null,zero,full,random,urandom,tty,fuse} "$root/dev/"
mkdir "$root"/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s null "$root/dev/kmsg"
touch "$root/dev/console" "$DIR/console.log"
mount --bind "$DIR/console.log" "$root/dev/console"

echo "$NAME" >/proc/sys/kernel/hostname
cd "$root"
pivot_root . .old
umount -l /.old
mount --make-rshared /
exec env -i container=lab /lib/systemd/systemd --show-status=false
