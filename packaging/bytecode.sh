# shellcheck shell=sh disable=SC2154
# Without bytecode for the node's Python, every command would start slowly.

library=$root/usr/lib/k3s-shutdownd

# The one that the launcher chooses.
python_in_use() {
    for python in /usr/bin/python3 $(seq -f /usr/bin/python3.%g @newest@ -1 @oldest@); do
        if "$python" -IS -c 'import sys; sys.exit(not @oldest@ <= sys.version_info.minor <= @newest@)' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo false
}

has_bytecode() {
    tag=$("$(python_in_use)" -IS -c 'import sys; print(sys.implementation.cache_tag)') &&
        [ -e "$library/k3s_shutdownd/__pycache__/__init__.$tag.pyc" ]
}

compile_bytecode() {
    has_bytecode && return 0
    remove_bytecode
    "$(python_in_use)" -IS -W ignore -m compileall -q -j0 --invalidation-mode checked-hash "$library" ||
        warn "could not compile bytecode"
}

remove_bytecode() {
    [ -d "$library" ] || return 0
    find "$library" -xdev \( -path '*/__pycache__/*.pyc' -o -name __pycache__ -empty \) -delete || true
}

# The daemon still runs the old one, which may be gone by the time that it needs a child.
after_new_python() {
    has_bytecode && return 0
    compile_bytecode
    systemd_runs || return 0
    run_daemon try-restart
}
