# shellcheck shell=sh disable=SC2154
# A package that was built without its Python at hand has no bytecode, and would start slowly.
# The builder sets $python and $has_bytecode.

library=$root/usr/lib/k3s-shutdownd

compile_bytecode() {
    [ "$has_bytecode" = no ] || return 0
    "$python" -IS -m compileall -q --invalidation-mode checked-hash "$library" || warn "could not compile bytecode"
}

remove_bytecode() {
    [ "$has_bytecode" = no ] && [ -d "$library" ] || return 0
    find "$library" -xdev \( -path '*/__pycache__/*.pyc' -o -name __pycache__ -empty \) -delete || true
}
