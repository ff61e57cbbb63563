"""The machine: processes, files, network namespaces, and the kernel's networking over netlink."""
