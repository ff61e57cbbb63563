# The files are ready-made, perhaps for another architecture, so nothing is stripped, compiled or scanned.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: cni-order
Version: @@version
Release: 1
Summary: CNI plugin that keeps container networks working and cleans up after them
License: Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND MPL-2.0
Packager: @@maintainer
AutoReqProv: no
Requires: @@rpm_python, nftables
Requires(post): @@rpm_python, coreutils
Requires(preun): findutils, /usr/bin/flock
Recommends: containernetworking-plugins, iptables

%description
cni-order wraps other CNI plugins. It lets a host reach its macvlan containers,
restores what a firewall reload takes, removes the rules and leases that dead
containers leave, and tells the runtime which of several addresses to use.

%install
cp -a %{_topdir}/root/. %{buildroot}

%post
@@hooks
installed
if [ "$1" = 1 ]; then preset_and_start; fi

%triggerun -- cni-order < 0.4.0
@@hooks
# Those releases applied no preset. $2 counts the versions that stay installed.
if [ "$2" -gt 0 ]; then preset_and_start; fi

%preun
@@hooks
if [ "$1" = 0 ]; then
    systemctl --no-reload --quiet disable "$watch" || true
    removing
else
    replaced
fi

%postun
@@hooks
if [ "$1" = 0 ]; then removed; fi

%files
/opt/cni/bin/cni-order
/usr/bin/cni-order
/usr/lib/cni-order
/usr/lib/systemd/system/*
/usr/lib/systemd/system-preset/*
@@neighbours
/usr/share/bash-completion/completions/cni-order
/usr/share/cni-order
/usr/share/zsh/site-functions/_cni-order
%doc /usr/share/doc/cni-order
%doc /usr/share/man/man8/cni-order.8.gz
%license /usr/share/licenses/cni-order
