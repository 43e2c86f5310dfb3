#!/usr/bin/env bash
# Waits for the end of its input, which comes however the test ends. Then removes what Docker
# holds of the Compose project NAME, and all that was made from NAME's stand-in images.
# Usage: clean-up.sh NAME
set -uo pipefail
cat >/dev/null

status=0
made=label=stand-in=$1 composed=label=com.docker.compose.project=$1
docker ps --all --quiet --filter "$made" | xargs -r docker rm --force --volumes || status=1
docker network ls --quiet --filter "$composed" | xargs -r docker network rm || status=1
docker volume ls --quiet --filter "$composed" | xargs -r docker volume rm || status=1
docker image prune --all --force --filter "$made" || status=1
exit "$status"
