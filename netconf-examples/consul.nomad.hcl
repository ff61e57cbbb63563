# A web server on the network of host-link-consul.conflist, beside a stock Consul agent on the host. Consul gets its
# VLAN address and checks it there. The second task finds it by DNS. Needs the raw_exec driver and busybox.
job "web" {
  datacenters = ["dc1"]

  group "web" {
    network {
      mode = "cni/vlan60"

      port "http" {
        to = 8080
      }
    }

    service {
      name         = "web"
      port         = "http"
      address_mode = "alloc"

      check {
        type         = "http"
        path         = "/"
        address_mode = "alloc"
        interval     = "2s"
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

    task "lookup" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["sh", "-c", "while sleep 2; do busybox nslookup -type=a web.service.consul 169.254.1.1; done"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
