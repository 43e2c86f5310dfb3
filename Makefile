# Each target finds MySQL's mysqld by itself, or installs it; see the README.
.PHONY: demo test test-all test-apps test-debezium test-install lint bench chaos crashes simulation test-upgrade model sweep batches fuzz

# Tests that fill disks mount small ones, which end with them.
OWN_MOUNTS = unshare --map-root-user --mount

demo:
	exec cargo run --profile quick --locked -- demo $(ARGS)

test:
	cargo test --locked

# Also needs sysbench, PHP with mysqli, Ruby with mysql2, Java with MariaDB Connector/J
# ($(MARIADB_JAR)), Go with go-sql-driver, and for $(PYTHON) or python3 the packages that .ci/run installs;
# then protoc, promtool and chromedriver; then Docker with Compose, mmdebstrap and micromamba.
test-all: test
	cargo test --locked --test drivers
	cargo test --locked --test apps django
	$(OWN_MOUNTS) cargo test --locked --test disks
	$(OWN_MOUNTS) cargo test --locked --test chaos
	cargo test --locked --test vitess
	cargo test --locked --test prometheus
	cargo test --locked --test browser
	cargo test --locked --test containers

# Also needs Alembic, and Debian's wordpress and mediawiki, or their folders in $(WORDPRESS) and $(MEDIAWIKI).
test-apps:
	cargo test --locked --test apps

# Needs Java, pip, and Debian's libgrpc-java.
test-debezium:
	cargo test --locked --test debezium

# Installs the last commit, from git and from its package file.
test-install:
	cargo test --locked --test install

# Builds the first release from git, and upgrades two of its gates under writes.
test-upgrade:
	cargo test --locked --test rolling_upgrade

# Needs ruff, rubocop, phpcs, shellcheck, biome, gofmt and a C++ compiler.
lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test drivers --test apps --test vitess --test prometheus --test browser --test debezium --test containers --test chaos --test install --test disks --test rolling_upgrade -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	cargo fmt --check --manifest-path benches/fleet/Cargo.toml
	biome lint --error-on-warnings src/admin/page
	ruff check --no-cache tests
	ruff format --no-cache --check tests
	rubocop --lint --cache false tests/drivers
	phpcs -n --standard=PSR12 tests/drivers tests/apps
	test -z "$$(gofmt -l tests/drivers)"
	shellcheck .ci/run fuzz/run tests/containers/*.sh

# Needs sysbench, haproxy and pt-online-schema-change.
bench:
	cargo clippy --locked --manifest-path benches/fleet/Cargo.toml --target-dir target -- -D warnings
	cargo bench --locked --bench proxies
	cargo bench --locked --bench sql
	cargo bench --locked --bench schema
	cargo bench --locked --bench keys
	cargo bench --locked --bench path

# Ten minutes of faults; SEED chooses which.
SEED ?= 1
chaos:
	CHAOS_SEED=$(SEED) CHAOS_SECONDS=600 $(OWN_MOUNTS) cargo test --profile quick --locked --test chaos -- --nocapture

# Twenty crashes of the primary in a row, under writes.
crashes:
	CRASHES=20 cargo test --locked --test gate crashes_again -- --nocapture

# Schedules of faults for the controller, atomic commits and switches of tables, in simulated time.
SIMULATION_SEEDS ?= 0..10000
simulation:
	SIMULATION_SEEDS=$(SIMULATION_SEEDS) cargo test --profile quick --locked --lib simulation -- --nocapture

# Random sessions with a fault at each exchange with MySQL; SEED is the first of a hundred.
model:
	MODEL_SEED=$(SEED) MODEL_SEEDS=100 cargo test --locked --test model -- --nocapture

# 200,000 random reads and writes, and 100,000 under random keys, compared with one MySQL; SWEEP chooses the seeds.
SWEEP ?= 0..1000
sweep:
	SWEEP=$(SWEEP) cargo test --profile quick --locked --test sweep -- --nocapture

# Point reads under each of MySQL's collations, in batches and alone.
batches:
	BATCH_COLLATION_STEP=1 cargo test --locked --test gate batches::generated

# Ten minutes for each reader of untrusted bytes. Needs a C++ compiler.
fuzz:
	fuzz/run packets
	fuzz/run lexer
	fuzz/run binlog
