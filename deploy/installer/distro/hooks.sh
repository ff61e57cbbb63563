# shellcheck shell=sh
# What the scripts of both packages do. None of it touches records, rules or containers. rpm would expand a percent sign.

lib=${DPKG_ROOT:-}@@lib
release=$lib/@@release
watch=cni-order-watch.service

systemd_is_running() {
    [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]
}

systemd() {
    if systemd_is_running; then systemctl "$@" || true; fi
}

# If install.sh has put the unit here before, then whether watch is on has been the operator's choice.
has_unit_of_install_sh() {
    [ -e "${DPKG_ROOT:-}/usr/local/lib/systemd/system/$watch" ]
}

# For the .rpm. The .deb has Debian's helpers for this.
preset_and_start() {
    if has_unit_of_install_sh || ! command -v systemctl >/dev/null; then return 0; fi
    systemctl --no-reload --quiet preset "$watch" || true
    systemd daemon-reload
    if systemctl --quiet is-enabled "$watch"; then systemd start "$watch"; fi
}

tell_neighbours() {
@@reload
}

name_affected_conflists() {
    if [ -n "${DPKG_ROOT:-}" ]; then return 0; fi
    timeout -s KILL @@patience @@python -ISB "$release/cni_order_affected.py" @@executable ||
        echo "cni-order: @@unchecked" >&2
}

installed() {
    @@python -ISB "$release/cni_order/bytecode.py" || echo "cni-order: its first calls will compile it" >&2
    systemd daemon-reload
    tell_neighbours
    if [ -d "${DPKG_ROOT:-}/opt/cni/cni-order/releases" ]; then
        echo "cni-order: /opt/cni/cni-order is from install.sh; see /usr/share/doc/cni-order/docs/install.md" >&2
        systemd try-restart "$watch"
    fi
    name_affected_conflists
}

forget_bytecode() {
    if [ -d "$release" ]; then find "$release" -name __pycache__ -prune -exec rm -rf {} +; fi
}

# The next version is in place, and this one's files are about to go. Calls that are running on them get time to end.
replaced() {
    if [ ! -d "$release" ] || [ "$(readlink "$lib/selected")" = @@release ]; then return 0; fi
    systemd daemon-reload
    systemd try-restart "$watch"
    flock --timeout 120 "$release" true || true
    forget_bytecode
}

removing() {
    systemd stop "$watch"
    systemd disable --now --quiet cni-order-maintenance.timer
    forget_bytecode
}

removed() {
    systemd daemon-reload
}
