"""This package speaks to the machine itself: systemd, logind, the journal, processes, mounts, files and the clock."""
