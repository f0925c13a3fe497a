# shellcheck shell=sh
# What happens around an install, an upgrade and a removal. The .deb, the .rpm and
# `k3s-shutdownd install` all run these functions. None restarts logind or k3s, or touches a pod.

root=${DPKG_ROOT:-}
daemon='k3s-shutdownd.service'
hook='k3s-shutdownd-hook.service'
reboot='k3s-shutdownd-reboot'

warn() {
    echo "k3s-shutdownd: $*" >&2
}

# False while an image is being built.
systemd_runs() {
    [ -d "$root/run/systemd/system" ]
}

# set_boot_state enable|disable
set_boot_state() {
    command -v systemctl >/dev/null || return 0
    systemctl ${root:+"--root=$root"} --quiet --no-reload "$1" "$daemon" "$hook" || warn "could not $1 the units"
}

# The daemon starts the hook. We must not: it is ordered after k3s, which may never finish starting.
run_daemon() {
    systemctl "$1" "$daemon" || warn "the daemon did not start; see 'journalctl -u $daemon'"
}

reread_files() {
    if command -v journalctl >/dev/null; then
        journalctl ${root:+"--root=$root"} --update-catalog || warn "could not update the journal catalog"
    fi
    if systemd_runs; then
        systemctl daemon-reload || warn "could not reload systemd"
    fi
}

# What is behind a link or a mount may be someone else's.
is_plain_directory() {
    [ -d "$1" ] || return 1
    if [ -L "$1" ] || mountpoint -q "$1"; then
        warn "leaving $1 alone: it is a link or a mount point"
        return 1
    fi
}

# remove_from DIRECTORY NAME...
remove_from() (
    is_plain_directory "$1" && cd "$1" || return 0
    shift
    rm -f -- "$@" || true
)

remove_if_empty() {
    rmdir "$@" 2>/dev/null || true
}

# Units under /usr/local would hide the package's.
refuse_second_copy() {
    if [ -e "$root/usr/local/lib/k3s-shutdownd/installed.json" ]; then
        warn "already installed with pip or pipx; run 'k3s-shutdownd uninstall' first"
        exit 1
    fi
}

after_install() {
    set_boot_state enable
    reread_files
    systemd_runs || return 0
    run_daemon restart
}

after_upgrade() {
    reread_files
    systemd_runs || return 0
    if systemctl --quiet is-enabled "$daemon"; then
        run_daemon restart
    else
        run_daemon try-restart
    fi
}

# before_removal EXECUTABLE
before_removal() {
    if systemd_runs; then
        systemctl --quiet disable --now "$reboot.timer" 2>/dev/null || true
        systemctl stop "$reboot.service" 2>/dev/null || true
        systemctl stop "$daemon" || warn "could not stop the daemon"
        # Nothing would be left to lift our cordon.
        timeout --kill-after=5 30 "$1" resume --marks-only </dev/null ||
            warn "could not uncordon the node; if the node stays unschedulable, run 'kubectl uncordon'"
        # Outside a shutdown the hook does nothing.
        systemctl stop "$hook" || warn "could not stop the hook"
    fi
    set_boot_state disable
}

after_removal() {
    remove_from "$root/run/systemd/logind.conf.d" zz-k3s-shutdownd.conf
    for overrides in "$root"/run/systemd/system/*.service.d; do
        remove_from "$overrides" '~k3s-shutdownd.conf'
    done
    # Stale metrics would go on saying that the node is protected.
    if metrics=$(readlink "$root/var/lib/k3s-shutdownd/metrics.prom"); then
        remove_from "$root${metrics%/*}" k3s-shutdownd.prom
    fi
    remove_from "$root/var/lib/k3s-shutdownd" metrics.prom boot.json ready.json
    remove_from "$root/run/k3s-shutdownd" k3s-shutdownd.prom reserve k3s.json api.json reboot.json
    remove_from "$root/var/lib/prometheus/node-exporter" k3s-shutdownd.prom
    remove_from "$root/var/lib/node_exporter/textfile_collector" k3s-shutdownd.prom
    reread_files
    if systemd_runs && systemctl --quiet is-active systemd-logind.service; then
        # A restart would end sessions, and older versions have no ExecReload.
        systemctl kill --kill-who=main --signal=HUP systemd-logind.service || warn "could not reload logind"
    fi
}

purge() {
    state=$root/var/lib/k3s-shutdownd
    if is_plain_directory "$state"; then
        if is_plain_directory "$state/reports"; then
            rm -f "$state"/reports/*.json || true
        fi
        remove_from "$state" last-good-config.json
        remove_if_empty "$state/reports" "$state"
    fi
    remove_from "$root/run/k3s-shutdownd" progress.jsonl progress.lock daemon.json pods.json urgency.json announcement.json
    remove_if_empty "$root/run/k3s-shutdownd"
}
