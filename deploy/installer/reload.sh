# shellcheck shell=sh
# Have a running systemd-networkd and NetworkManager read their configuration again. udev notices new files by itself.

if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    if systemctl --quiet is-active systemd-networkd.service; then networkctl reload || true; fi
    if systemctl --quiet is-active NetworkManager.service; then nmcli general reload conf || true; fi
fi
