# The .deb or .rpm on the control machine. Without one, the role only configures what is installed.
k3s_shutdownd_package: ""

# Any keys of config.yaml. They go into a drop-in, so the packaged file stays as it is.
k3s_shutdownd_config: {}
