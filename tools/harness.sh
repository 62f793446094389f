# shellcheck shell=bash
# Sourced by `bench` and `demo`, which are two commands of the program in tools/harness.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
source "$root/tools/programs.sh"

# harness debug|release COMMAND ARGUMENT...
harness() {
  local target profile=$1 options=() argument
  shift
  target=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")
  for argument; do
    case $argument in
      --) break ;;
      --tidemark | --tidemark=* | -h | --help) profile=debug ;;
    esac
  done
  [[ $profile == debug ]] || options=(--release)
  # With a benchmark among the targets, `cargo bench` and `cargo test` can reuse the dependencies.
  (cd "$root" && cargo build --locked --workspace --bins --bench stages "${options[@]}")
  HARNESS_FOLDER=${HARNESS_FOLDER:-$target/bench} HARNESS_TIDEMARK=$target/$profile/tidemark \
    exec "$target/$profile/harness" "$@"
}
