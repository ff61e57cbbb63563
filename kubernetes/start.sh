# shellcheck shell=sh
# What the DaemonSet's pod runs: install.sh on the node, and then `cni-order watch`.
# The pod's arguments are for install.sh, except that those after `--` are for `watch`.
# Every program here is the node's own, through the image's links into /host.
set -eu

bin=/opt/cni/bin
uninstall=
previous=
for argument in "$@"; do
    case $argument in
    --) break ;;
    --bin-dir=*) bin=${argument#*=} ;;
    --uninstall) uninstall=yes ;;
    esac
    if [ "$previous" = --bin-dir ]; then bin=$argument; fi
    previous=$argument
done

# Run install.sh on the node, with the arguments that stand before any `--`.
install_on_node() {
    after_dashes=
    for argument in "$@"; do
        shift
        if [ "$argument" = -- ]; then after_dashes=yes; fi
        if [ -z "$after_dashes" ]; then set -- "$@" "$argument"; fi
    done
    # Only this pod sees the mount, so nothing on the node has changed when install.sh looks for a Python.
    mount --bind /cni-order /host/tmp
    # This pod is the node's `watch`, so the node needs no service for it.
    chroot /host /tmp/install.sh --no-service "$@"
}

install_on_node "$@"
for argument in "$@"; do
    shift
    if [ "$argument" = -- ]; then break; fi
done

if [ "$uninstall" ]; then set -- sleep infinity; else set -- "$bin/cni-order" watch "$@"; fi
# `watch` must see the netns mounts that the runtime makes later. With exec, SIGTERM reaches it, and the pod's own
# mount namespace ends, whose copies of the node's mounts would keep volumes and namespaces in use.
exec nsenter --target 1 --mount -- "$@"
