shutdownGracePeriodByPodPriority:
  - priority: 0
    shutdownGracePeriodSeconds: 60
  - priority: 2000000000
    shutdownGracePeriodSeconds: 20
stopInPlace: always
deferNotReady: auto
infrastructure:
  - {name: a, role: storage, namespace: a}
  - {name: b, role: driver, namespace: b}
  - {name: c, role: network, namespace: c}
stayCordoned: true
observeOnly: true
