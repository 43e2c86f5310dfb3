#!/usr/bin/env bash
# Makes stand-ins for the official images without pulling any: NAME-debian, NAME-rust, NAME-mysql
# and NAME-etcd, each with the label stand-in=NAME. Debian's part is kept in the folder CACHE.
# Usage: stand-ins.sh NAME CACHE
set -euo pipefail
name=$1 cache=$2
cd "$(dirname "$0")"

for program in mmdebstrap micromamba; do
    command -v "$program" >/dev/null || { echo "install $program to make the images" >&2; exit 1; }
done
mkdir -p "$cache"
work=$(mktemp -d "$cache/work.XXXXXX")
trap 'wait; rm -rf "$work"' EXIT

# Begins an image with Debian's essential packages and those in $1.
begin() {
    local kept=$cache/bookworm-$1.tar
    if [[ ! -f $kept ]]; then
        mmdebstrap --quiet --variant=essential --include="$1" bookworm "$files"
        mv "$files" "$kept"
    fi
    cp "$kept" "$files"
}

# add TO FROM PATH... puts these paths of the folder FROM into the image's folder TO.
add() {
    tar --append --file="$files" --owner=0 --group=0 --mode=a+rX \
        --transform="s,^,$1/,S" --directory="$2" "${@:3}"
}

# finish KIND INSTRUCTION...
finish() {
    local changes=("LABEL stand-in=$name" "${@:2}")
    docker import "${changes[@]/#/--change=}" "$files" "$name-$1"
    rm "$files"
}

# This machine's toolchain, with every crate at hand and no optimisation, to build in minutes.
(
    files=$work/rust.tar
    begin gcc,libc6-dev
    add opt/rust "$(rustc --print sysroot)" bin/cargo bin/rustc lib
    cargo vendor --locked --quiet --manifest-path=../../Cargo.toml "$work/crates"
    mkdir "$work/.cargo"
    printf '%s\n' 'net.offline = true' 'source.crates-io.replace-with = "vendored"' \
        'source.vendored.directory = "/crates"' >"$work/.cargo/config.toml"
    add . "$work" .cargo crates
    finish rust "ENV PATH=/opt/rust/bin:/usr/bin" \
        "ENV CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off"
) &

files=$work/others.tar
begin tzdata
finish debian

micromamba create --yes --quiet --override-channels --channel=conda-forge --prefix="$work/conda" \
    mysql-server=8.4 mysql-client=8.4 etcd
mv "$work"/conda/bin/etcd{,ctl} "$work"

begin tzdata
add opt/mysql "$work/conda" bin lib share
add usr/local/bin . mysql-entrypoint.sh
cat >"$work/my.cnf" <<'END'
[mysqld]
basedir = /opt/mysql
datadir = /var/lib/mysql
!includedir /etc/mysql/conf.d
END
add etc "$work" my.cnf
finish mysql "ENV PATH=/opt/mysql/bin:/usr/local/bin:/usr/bin" 'ENTRYPOINT ["mysql-entrypoint.sh"]'

# Like the official image, it has no shell.
add usr/local/bin "$work" etcd etcdctl
finish etcd

wait $!
