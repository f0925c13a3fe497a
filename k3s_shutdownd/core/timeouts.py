"""This module has every fixed length of time, in seconds.

`plan/timing.py` says how the time of one shutdown is divided.
"""

# These say how long to pause before looking again.
TICK = 0.02
"""Use it for a process or the runtime, whose change is due at any instant."""
GLANCE = 0.1
"""Use it for something in memory or in one small file."""
POLL = 0.25
"""Use it for something that costs this machine a scan or a connection."""
PAUSE = 0.5
"""Use it for something that costs the API a request."""
IDLE = 10.0
"""Use it for something that nobody is waiting for."""
RECHECK = 30.0
"""Use it for something that is known, and seldom changes."""
SELDOM = 3600.0
"""Use it for something that costs seconds of a processor, such as asking the package manager."""

# These say how long to wait for an answer.
MOMENT = 1.0
"""Use it for something that takes no time unless it is broken, or that is only nice to have."""
SETTLE = 2.0
"""Use it for a state that may be about to pass, such as a killed process or the scheduler's first try."""
LOOKUP = 3.0
"""Use it for something that we can do without, such as the list of the other nodes."""
CALL = 5.0
"""Use it for a program that we need an answer from: systemd, the runtime, k3s as it exits, or a server's daemon."""
SLOW_CALL = 20.0
"""Use it for a program that first has work to do: a daemon-reload, a CNI's teardown, or another node's cordon."""
CHORE = 120.0
"""Use it for work outside a shutdown, or under a deadline of its own, that only must not hang for good."""

# These say when the API counts as lost.
API_SILENCE = 7.0
"""An API that doesn't even take a connection for this long is dead."""
API_PATIENCE = 15.0
"""An API that takes connections and serves nothing gets this long.

Under k3s, an etcd election begins after 5 to 10 s.
"""
ANNOUNCED_SILENCE = 1.5
"""An API server gets only this long if it is known to be going, or while another could be asked."""
API_READ = 10.0
"""One request that reads may take this long."""
API_WRITE = 35.0
"""One request that writes may take this long.

It is more than a webhook may take, since a timeout fails our other requests too.
"""
LONGEST_RETRY_AFTER = 60.0
"""A server that asks to be left alone for longer is asked again after this."""

# Kubernetes, k3s and logind take these times.
KUBELET_EXTENSION = 2.0
"""kubelet adds this to a grace that a hook has used up."""
KUBELET_CYCLE = 10.0
"""kubelet writes the node's and the pods' status, and renews its lease, this often."""
PROPAGATION = 0.3
"""The controllers pass a pod's readiness on to the other nodes within this."""
PROXY_SYNC = 1.2
"""kube-proxy reloads once a second at most."""
SPREAD = 3.0
"""Every proxy has acted on a pod's readiness by then.

Traefik is the slowest. It sleeps for 2 s after each reload, and then needs time for the next.
"""
FLANNEL_RUNS_ON = 4.0
"""A k3s that waits for its datastore tells flannel to stop a second later than this after its TERM."""
RUNTIME_START = 40.0
"""containerd may take this long to load on a slow node."""
WATCH_RECOVERY = 125.0
"""After a long outage of the API, client-go sleeps up to a minute before it watches, and again before it lists."""
CONTROLLER_LAG = 60.0
"""A controller that wants a pod replaced has done so this long after a node's return, even one that had to start."""
POD_RECOVERY = 120.0
"""A pod that isn't ready this long after its node is back is worth an Event."""
LOGIND_DEFAULT_LIMIT = 5.0
"""logind lets a lock delay a shutdown for this long, unless it is configured."""

# This says when a node counts as starved.
STARVED_SCAN = 0.2
"""A scan of /proc takes a hundredth of a second, and this long only on a node that is short of processor time."""

# These say what the order of the pods is worth.
HEAD_START = 8.0
"""A tier has this to itself before a later one's grace may cost the order."""
STAGGER = 10.0
"""Tiers that all start beside one that overstays are this far apart, so that each has its head start."""

# This says what a pod needs in order to stop.
USUAL_EXIT = 10.0
"""Most pods exit within this time of their signal, however much grace they ask for."""

# A word that nobody has taken back lapses after these times.
CLAIM_LIFE = 60.0
"""A process may have died since it claimed the reboot lock or asked for a shorter deadline, so those lapse."""
ANNOUNCEMENT_LIFE = 300.0
"""A node's word that the whole cluster is going down holds for this long."""
REBOOT_DELAY = 600.0
"""Others' delay locks may hold up the reboot that `reboot` has asked for after its drain, for this long."""
LONGEST = 24 * 3600
"""No setting or request may name a longer time."""
