#!/bin/sh
# usage: sh build.sh PATH/TO/libtorch_cpu.so [FOLDER]
#
# Prints the path of the simulator's shared library for that torch, and builds it first unless the
# cache has it. On failure, prints one message to standard error. Both loaders run this script.
#
# With FOLDER it also copies the library there, under the name by which this script finds it in a
# folder `prebuilt` beside itself. A wheel has that folder, and so needs no compiler.
#
#   OFFCHECK_CACHE  the cache (default: $XDG_CACHE_HOME/offcheck, or ~/.cache/offcheck)
#   CXX             the compiler (default: the first of c++, g++ and clang++)
set -eu
export LC_ALL=C # the order of the sources is part of the cache key

OLDEST_MINOR=11
NEWEST_MINOR=16
SUPPORTED="torch 2.$OLDEST_MINOR to 2.$NEWEST_MINOR is supported"

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

version_part() {
    sed -n "s/^#define TORCH_VERSION_$1 //p" "$version_header"
}

# The headers sit beside the library's real folder, in wheels and in conda environments.
locate_torch() {
    [ -f "$1" ] || fail "$1 does not exist, and only the Linux builds of torch are supported"
    libtorch=$(readlink -f "$1")
    lib=$(dirname "$libtorch")
    include=$(dirname "$lib")/include
    version_header=$include/torch/headeronly/version.h
    [ -f "$version_header" ] ||
        fail "the torch in $lib is too old or lacks its C++ headers ($SUPPORTED)"
    version=$(version_part MAJOR).$(version_part MINOR).$(version_part PATCH)
    # A newer torch gets its chance: the compiler and the self-test will judge it.
    [ "$(version_part MAJOR)" -gt 2 ] || [ "$(version_part MINOR)" -ge $OLDEST_MINOR ] ||
        fail "torch $version is too old ($SUPPORTED)"
}

# The size and time tell apart builds of torch that share a version and a place.
cache_key() {
    stat -c '%n %s %Y' "$libtorch" | with_sources
}

# Builds of torch from one commit can share a library, on any machine.
prebuilt_name() {
    commit=$(grep -s '^git_version' "$lib/../version.py" || cache_key)
    echo "torch-$version-$(echo "$commit" | with_sources).so"
}

with_sources() {
    cat - "$sources"/*.h "$sources"/*.cpp "$0" | sha256sum | cut -c 1-16
}

find_compiler() {
    for compiler in "${CXX:-c++}" "${CXX:-g++}" "${CXX:-clang++}"; do
        command -v "${compiler%% *}" >/dev/null && return
    done
    fail "no C++ compiler was found (tried ${CXX:-c++, g++ and clang++}): install one that has" \
        "C++20, or set OFFCHECK_SIMCUDA_LIB to a library that was built elsewhere"
}

# One translation unit, because nearly all of the time goes into torch's headers. No rpath, because
# torch is always loaded first; so the result can be copied to other machines.
compile() {
    for source in "$sources"/*.cpp; do
        printf '#include "%s"\n' "${source##*/}"
    done | $compiler -std=c++20 -O1 -DNDEBUG -Wall -fPIC -fvisibility=hidden -shared \
        -iquote "$sources" -isystem "$include" -x c++ - -o "$1" -L"$lib" -ltorch_cpu -lc10
}

build() {
    find_compiler
    { mkdir -p "$cache" && touch "$stem.lock"; } 2>/dev/null ||
        fail "cannot write to $cache: set OFFCHECK_CACHE to a writable folder"
    # The lock only saves work. The rename is what keeps readers from seeing half a library.
    exec 9>>"$stem.lock"
    flock 9 2>/dev/null || true
    [ ! -f "$stem.so" ] || return 0

    work=$(mktemp -d "$stem.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    if ! compile "$work/library" >"$work/log" 2>&1; then
        mv "$work/log" "$stem.log"
        fail "$compiler could not build them for torch $version ($SUPPORTED): see $stem.log"
    fi
    mv "$work/library" "$stem.so"
}

[ $# -eq 1 ] || [ $# -eq 2 ] || fail "usage: sh build.sh PATH/TO/libtorch_cpu.so [FOLDER]"
sources=$(dirname "$0")
locate_torch "$1"
cache=${OFFCHECK_CACHE:-${XDG_CACHE_HOME:-${HOME:-.}/.cache}/offcheck}/simcuda
stem=$cache/torch-$version-$(cache_key)
[ ! -d "$sources/prebuilt" ] || [ ! -f "$sources/prebuilt/$(prebuilt_name)" ] ||
    stem=$sources/prebuilt/$(basename "$(prebuilt_name)" .so)
[ -f "$stem.so" ] || build
[ $# -eq 1 ] || cp "$stem.so" "$2/$(prebuilt_name)"
readlink -f "$stem.so"
