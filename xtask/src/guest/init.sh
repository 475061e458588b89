#!/busybox sh
# shellcheck shell=dash
# A guest's first process: puts its file system together, then hands over to supervise.sh.
set -eu
/busybox mkdir -p /bin /proc /host /job /memory /guest
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin

for module in /modules/*.ko; do
    if [ -e "$module" ]; then insmod "$module"; fi
done

mount -t virtiofs -o ro host /host
mount -t tmpfs memory /memory
mkdir /memory/changes /memory/scratch
mount -t virtiofs job /job
root=$(cat /job/root-folder)
# A link keeps the commas and colons of a path out of the mount's options.
ln -s "/host$root" /lower
mount -t overlay -o lowerdir=/lower,upperdir=/memory/changes,workdir=/memory/scratch root /guest

# provide TYPE SOURCE FOLDER
provide() {
    mkdir -p "/guest$3"
    mount -t "$1" "$2" "/guest$3"
}
provide proc proc /proc
provide sysfs sysfs /sys
provide tracefs tracefs /sys/kernel/tracing
provide debugfs debugfs /sys/kernel/debug
provide cgroup2 cgroup2 /sys/fs/cgroup
provide devtmpfs devtmpfs /dev
provide devpts devpts /dev/pts
provide tmpfs tmpfs /dev/shm
provide tmpfs tmpfs /run
job=/guest/run/job
mkdir "$job"
mount -o move /job "$job"
provide virtiofs workspace "$(cat "$job/workspace-folder")"

# lend FOLDER PLACE
lend() {
    mkdir -p "/guest$2"
    mount -o bind "/host$1" "/guest$2"
}
while read -r folder; do lend "$folder" "$folder"; done <"$job/borrowed-folders"
if [ "$root" != / ]; then
    lend / /host
    # Only the guest can run the program that writes the loader's cache.
    chroot /guest /sbin/ldconfig -X
fi

ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr

kernel=$(cat "$job/kernel-folder")
for folder in /lib/modules /usr/lib/debug/boot /usr/lib/debug/lib/modules; do
    if [ "$folder" = /lib/modules ] || [ "$(cat "$job/dwarf")" = yes ]; then
        lend "$kernel$folder" "$folder"
    else
        # The host may have debug files for the very same kernel.
        provide tmpfs tmpfs "$folder"
    fi
done

ip link set lo up
hostname guest
cp /busybox /guest/run/busybox
exec switch_root /guest /run/busybox sh /run/job/supervise.sh
