# shellcheck shell=sh
# What the scripts of both packages do. None of it touches records, rules or containers. rpm would expand a percent sign.

lib=${DPKG_ROOT:-}@@lib
release=$lib/@@release

systemd() {
    if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then systemctl "$@" || true; fi
}

tell_neighbours() {
@@reload
}

installed() {
    @@python -ISB "$release/cni_order_bytecode.py" || echo "cni-order: its first calls will compile it" >&2
    systemd daemon-reload
    tell_neighbours
    if [ -d "${DPKG_ROOT:-}/opt/cni/cni-order/releases" ]; then
        echo "cni-order: /opt/cni/cni-order is from install.sh; see /usr/share/doc/cni-order/docs/install.md" >&2
    fi
}

forget_bytecode() {
    if [ -d "$release" ]; then find "$release" -name __pycache__ -prune -exec rm -rf {} +; fi
}

# The next version is in place, and this one's files are about to go. Calls that are running on them get time to end.
replaced() {
    if [ ! -d "$release" ] || [ "$(readlink "$lib/selected")" = @@release ]; then return 0; fi
    systemd daemon-reload
    systemd try-restart cni-order-watch.service
    flock --timeout 120 "$release" true || true
    forget_bytecode
}

removing() {
    systemd disable --now --quiet cni-order-watch.service cni-order-maintenance.timer
    forget_bytecode
}

removed() {
    systemd daemon-reload
}
