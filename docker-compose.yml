# Two shards of three MySQL servers each, etcd and a gate; see docs/containers.md.

# Docker passes a name that it does not know, such as a stopped tablet's, on to the host's
# resolver, which may stall or answer with a stranger. A replica cannot be stopped while it
# looks its primary up, so a failover waits as long. These fail the lookup within a second.
x-own-names-only: &own-names-only
  dns: 127.0.0.1
  dns_search: .
  dns_opt: ["timeout:1", "attempts:1"]

x-tablet: &tablet
  <<: *own-names-only
  image: ${MYSQL_IMAGE:-mysql:8.4}
  # mysqld exits after it has cloned another server.
  restart: unless-stopped
  stop_grace_period: 1m
  environment:
    MYSQL_ROOT_PASSWORD: root
    MYSQL_ROOT_HOST: localhost
  healthcheck:
    # Over TCP and as the gate, so that it passes only once initialisation is complete.
    test: [CMD, mysql, --host=127.0.0.1, --user=shardgate, --password=shardgate, --execute=DO 0]
    interval: 5s
    timeout: 10s
    start_period: 5m

x-options: &options ./docker/my.cnf:/etc/mysql/conf.d/shardgate.cnf:ro,z
x-init: &init ./docker/init.sql:/docker-entrypoint-initdb.d/shardgate.sql:ro,z

x-gate: &gate
  <<: *own-names-only
  image: ${GATE_IMAGE:-shardgate}
  pull_policy: never
  restart: unless-stopped
  # Longer than limits.drain_timeout.
  stop_grace_period: 45s
  read_only: true
  cap_drop: [ALL]
  volumes: ["./docker/shardgate.toml:/etc/shardgate/shardgate.toml:ro,z"]

services:
  gate:
    <<: *gate
    build:
      context: .
      # Unset, they take the Dockerfile's defaults.
      args: [RUST_IMAGE, RUNTIME_IMAGE]
    ports:
      - 127.0.0.1:${GATE_PORT:-15306}:15306
      - 127.0.0.1:${GATE_ADMIN_PORT:-15000}:15000
    depends_on:
      etcd: &healthy { condition: service_healthy }
      zone1-100: *healthy
      zone1-101: *healthy
      zone1-102: *healthy
      zone1-200: *healthy
      zone1-201: *healthy
      zone1-202: *healthy

  gate2:
    <<: *gate
    profiles: [second-gate]
    ports:
      - 127.0.0.1:${GATE2_PORT:-15307}:15306
      - 127.0.0.1:${GATE2_ADMIN_PORT:-15001}:15000
    depends_on:
      gate: *healthy

  etcd:
    image: ${ETCD_IMAGE:-gcr.io/etcd-development/etcd:v3.6.14}
    restart: unless-stopped
    command:
      - /usr/local/bin/etcd
      - --data-dir=/etcd-data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: ["etcd:/etcd-data"]
    healthcheck:
      test: [CMD, /usr/local/bin/etcdctl, endpoint, health]
      interval: 5s
      timeout: 10s
      start_period: 1m

  zone1-100:
    <<: *tablet
    command: --server-id=100
    volumes: [*options, *init, "zone1-100:/var/lib/mysql"]

  zone1-101:
    <<: *tablet
    command: --server-id=101
    volumes: [*options, *init, "zone1-101:/var/lib/mysql"]

  zone1-102:
    <<: *tablet
    command: --server-id=102
    volumes: [*options, *init, "zone1-102:/var/lib/mysql"]

  zone1-200:
    <<: *tablet
    command: --server-id=200
    volumes: [*options, *init, "zone1-200:/var/lib/mysql"]

  zone1-201:
    <<: *tablet
    command: --server-id=201
    volumes: [*options, *init, "zone1-201:/var/lib/mysql"]

  zone1-202:
    <<: *tablet
    command: --server-id=202
    volumes: [*options, *init, "zone1-202:/var/lib/mysql"]

volumes:
  etcd:
  zone1-100:
  zone1-101:
  zone1-102:
  zone1-200:
  zone1-201:
  zone1-202:
