galaxy_info:
  author: k3s-shutdownd maintainers
  description: Installs and configures k3s-shutdownd
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
