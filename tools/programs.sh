# shellcheck shell=bash
# Sourced by the scripts beside it: finds the servers and peers that they run, or installs them.

programs_cache=${TESTBED_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tidemark}
mongodb_series=(5.0 6.0 7.0 8.0 8.3)
mongodb_default=8.0

fail() {
  echo "error: $1" >&2
  echo "hint: $2" >&2
  exit 1
}

# Prints the folder that holds the programs of conda-forge's PACKAGE or PACKAGE=VERSION.
installed() {
  local package=$1 folder=$programs_cache/${1/=/-} conda
  if [[ ! -e $folder/complete ]]; then
    conda=$(command -v micromamba || command -v conda) ||
      fail "the package $package is needed, and there is no micromamba or conda to install it" \
        "put its programs on PATH, or install micromamba (https://mamba.readthedocs.io) and run this again"
    echo "Installing $package from conda-forge into $folder" >&2
    rm -rf "$folder"
    "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$package" >&2 ||
      fail "$package could not be installed" "put its programs on PATH, and run this again"
    touch "$folder/complete"
  fi
  echo "$folder/bin"
}

# provide PACKAGE PROGRAM...: installs the package unless all the programs are on PATH.
provide() {
  local package=$1 folder
  shift
  if ! hash "$@" 2>/dev/null; then
    folder=$(installed "$package") || exit
    PATH=$PATH:$folder
  fi
}

provide_servers() {
  provide "mongodb=$mongodb_default" mongod mongos
  provide minio-server minio
}

provide_peers() {
  provide mongo-tools mongodump mongorestore mongoimport
  provide zstd zstd
}

# Azure's own emulator, which only npm has.
provide_azurite() {
  local folder=$programs_cache/azurite
  hash azurite-blob 2>/dev/null && return
  provide nodejs node npm
  if [[ ! -e $folder/complete ]]; then
    echo "Installing azurite from npm into $folder" >&2
    npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.37.0 >&2
    touch "$folder/complete"
  fi
  PATH=$PATH:$folder/node_modules/.bin
}

# A server holds a file open for each collection and index.
ulimit -n "$(ulimit -Hn)" 2>/dev/null || true
