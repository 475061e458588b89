# shellcheck shell=bash
# Read before a fixture's recipe, this makes the tools that the recipe names build for arm64.
# ARM64_ROOT is the guest's root, which has the libraries that Debian packs for no cross compiler.

# Drops the flags for x86's branch protection, and asks for arm64's: signed return addresses and BTI.
compile() {
    local word words=()
    for word; do
        case $word in
        -fcf-protection* | -Wl,-z,ibtplt) ;;
        -fuse-ld=lld | -fuse-ld=mold) words+=("$word" "-B$(linkers)") ;;
        -stdlib=libc++) words+=("$word" "-L$(echo "${ARM64_ROOT:?}"/usr/lib/llvm-*/lib)") ;;
        *) words+=("$word") ;;
        esac
    done
    # sys/sdt.h serves every architecture, but is installed among the host's own headers.
    command "${words[@]}" -mbranch-protection=standard -idirafter /usr/include/x86_64-linux-gnu
}

# A cross gcc looks for these linkers only in its own folders.
linkers() {
    local folder=${OUT%/*}/.linkers
    mkdir -p "$folder"
    ln -sf "$(type -P ld.lld)" "$(type -P ld.mold)" "$folder"
    echo "$folder"
}

gcc() { compile aarch64-linux-gnu-gcc "$@"; }
g++() { compile aarch64-linux-gnu-g++ "$@"; }
clang() { compile clang --target=aarch64-linux-gnu -Qunused-arguments "$@"; }
clang++() { compile clang++ --target=aarch64-linux-gnu -Qunused-arguments "$@"; }
rustc() { command rustc --target aarch64-unknown-linux-gnu -Clinker=aarch64-linux-gnu-gcc "$@"; }
go() { GOARCH=arm64 CGO_ENABLED=${CGO_ENABLED:-1} CC="aarch64-linux-gnu-gcc -B$(linkers)" command go "$@"; }

musl-gcc() {
    local specs=${OUT%/*}/.musl.specs
    sed "s,/usr/,${ARM64_ROOT:?}/usr/,g" "$ARM64_ROOT/usr/lib/aarch64-linux-musl/musl-gcc.specs" >"$specs"
    gcc -specs "$specs" -idirafter /usr/aarch64-linux-gnu/include "$@"
}

dwp() { aarch64-linux-gnu-dwp "$@"; }
objcopy() { aarch64-linux-gnu-objcopy "$@"; }
objdump() { aarch64-linux-gnu-objdump "$@"; }
strip() { aarch64-linux-gnu-strip "$@"; }
