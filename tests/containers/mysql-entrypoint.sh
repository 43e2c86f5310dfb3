#!/bin/bash
# Starts the stand-in for the official mysql image. Its arguments are options for mysqld.
set -euo pipefail

if ((EUID == 0)); then
    chown 999:999 /var/lib/mysql
    exec setpriv --reuid=999 --regid=999 --clear-groups "$0" "$@"
fi

server=(mysqld --defaults-file=/etc/my.cnf "$@")
if [[ ! -d /var/lib/mysql/mysql ]]; then
    "${server[@]}" --initialize-insecure
    "${server[@]}" --skip-networking &
    until mysqladmin --user=root ping &>/dev/null; do
        kill -0 $!
        sleep 0.2
    done
    # As in the official image, this fails under super_read_only, and it makes GTIDs.
    mysql_tzinfo_to_sql /usr/share/zoneinfo/Asia/Tokyo Asia/Tokyo | mysql --user=root mysql
    mysqladmin --user=root password "$MYSQL_ROOT_PASSWORD"
    for script in /docker-entrypoint-initdb.d/*.sql; do
        MYSQL_PWD=$MYSQL_ROOT_PASSWORD mysql --user=root <"$script"
    done
    kill $!
    wait $!
fi
exec "${server[@]}"
