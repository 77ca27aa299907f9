#!/bin/bash
# Builds a Debian guest with systemd into the folder $1. Needs root, mmdebstrap and e2fsprogs.
set -euo pipefail
image=$1
here=$(dirname "$(readlink -f "$0")")
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"
root=$scratch/root kernel=$scratch/kernel initrd=$scratch/initrd
mkdir -p "$image" "$kernel" "$initrd"/{dev,modules,root}

# Bookworm's Python 3.11 runs the host's wheels. Its default kernel predates Landlock's signal scope, so we take
# 6.12, and only unpack it: installing it would build a large initramfs that we have no use for.
export KERNEL_FOLDER=$kernel
# shellcheck disable=SC2016
mmdebstrap --quiet --mode=unshare --skip=chroot/mount/sys --variant=apt --dpkgopt=force-unsafe-io \
  --include=systemd-sysv,dbus-user-session,libpam-systemd,passwd,busybox-static,python3,python3-pystemd \
  --customize-hook='export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG; cd "$KERNEL_FOLDER" && apt-get -qq download \
    $(apt-cache depends linux-image-6.12-amd64 | grep -o -m1 "linux-image-6\.12\.[^ ]*")' \
  bookworm "$root"
dpkg-deb --fsys-tarfile "$kernel"/*.deb |
  tar -x -C "$kernel" --wildcards '*/vmlinuz-*' '*/virtio*' '*/kernel/fs/*' '*/kernel/lib/*' '*/kernel/crypto/*'
cp "$kernel"/boot/vmlinuz-* "$image/kernel"

# Just enough to mount the disks and a job's overlays. A module that is missing is built in.
for module in virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci virtio_blk \
  crc16 crc32c_generic mbcache jbd2 ext4 overlay; do
  for file in $(find "$kernel" -name "$module.ko.xz"); do
    xz -dc "$file" >"$initrd/modules/$module.ko"
    echo "/busybox insmod /modules/$module.ko" >>"$initrd/load"
  done
done
cp "$(find "$root/bin/" "$root/usr/bin/" -name busybox -print -quit)" "$initrd/busybox"
cat >"$initrd/init" <<'END'
#!/busybox sh
. /load
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /root
/busybox mount -t ext4 -o ro /dev/vdb /root/src
exec /busybox switch_root /root /sbin/init
END
chmod +x "$initrd/init"
(cd "$initrd" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$image/initrd"

mkdir "$root/src"
chroot "$root" useradd --create-home --uid 1000 --shell /bin/bash tester
# Out of sight, so that the guest can try both routes to a scope.
mkdir "$root/opt/pystemd"
mv "$root"/usr/lib/python3/dist-packages/pystemd* "$root/opt/pystemd"
cp "$here/tests.service" "$root/etc/systemd/system/"
tr -d - </proc/sys/kernel/random/uuid >"$root/etc/machine-id"
touch "$root/etc/.updated" "$root/var/.updated"
mke2fs -q -F -t ext4 -d "$root" "$image/root.img" 2G
touch "$image/built"
