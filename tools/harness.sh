# shellcheck shell=bash
# Sourced by `bench` and `demo`, which are two commands of the program in tools/harness.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
source "$root/tools/programs.sh"

# harness COMMAND ARGUMENT...
harness() {
  local target profile=release options=(--release) argument
  target=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")
  for argument; do
    case $argument in
      --) break ;;
      --tidemark | --tidemark=* | -h | --help) profile=debug options=() ;;
    esac
  done
  # With a benchmark among the targets, `cargo bench` and `cargo test` can reuse the dependencies.
  (cd "$root" && cargo build --locked --workspace --bins --bench stages "${options[@]}")
  HARNESS_FOLDER=${HARNESS_FOLDER:-$target/bench} HARNESS_TIDEMARK=$target/release/tidemark \
    exec "$target/$profile/harness" "$@"
}
