# Each target finds MySQL's mysqld by itself, or installs it; see the README.
.PHONY: demo test test-all lint bench

demo:
	exec cargo run --release --locked -- demo $(ARGS)

test:
	cargo test --locked

# Also needs sysbench, and PyMySQL for $(PYTHON) or python3.
test-all: test
	cargo test --locked --test drivers

# Needs ruff and shellcheck.
lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test drivers -- -D warnings
	ruff check --no-cache tests
	ruff format --no-cache --check tests
	shellcheck .ci/run

# Needs sysbench and haproxy.
bench:
	cargo bench --locked --bench proxies
