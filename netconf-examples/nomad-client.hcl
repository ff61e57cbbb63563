# What a Nomad client needs to find the plugins and the networks. Debian keeps the stock plugins in /usr/lib/cni.
client {
  cni_path       = "/opt/cni/bin:/usr/lib/cni"
  cni_config_dir = "/etc/cni/net.d"
}
