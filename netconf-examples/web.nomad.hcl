# A web server on the network of host-link.conflist. Nomad registers its VLAN address, and checks its health
# at that address, from the host. Needs Nomad 1.4 or later, the raw_exec driver and busybox.
job "web" {
  datacenters = ["dc1"]

  group "web" {
    network {
      mode = "cni/vlan50"

      port "http" {
        to = 8080
      }
    }

    service {
      name         = "web"
      provider     = "nomad"
      port         = "http"
      address_mode = "alloc"

      check {
        type         = "http"
        path         = "/"
        address_mode = "alloc"
        interval     = "5s"
        timeout      = "2s"
      }
    }

    task "httpd" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "8080", "-h", "local"]
      }

      template {
        destination = "local/index.html"
        data        = "Hello from the VLAN\n"
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
