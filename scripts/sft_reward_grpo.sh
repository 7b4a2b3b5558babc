#!/usr/bin/env bash
# SFT, then a reward model, then GRPO against it, all from one file of pairs. Repeating the command resumes it.
# Usage: scripts/sft_reward_grpo.sh [FOLDER [OVERRIDES...]]. The overrides go to all three runs.
set -euo pipefail

folder=${1:-outputs/pipeline}
shift || true
here=$(dirname "$0")
python=${PYTHON:-$([ -x "$here/../.venv/bin/python" ] && echo "$here/../.venv/bin/python" || echo python)}

# Hydra reads the folder's name from the environment, so that none of its characters is syntax.
export PIPELINE=$folder
in_folder() { printf '${oc.env:PIPELINE}/%s' "$1"; }

"$python" -m runner rl_method=sft train.max_steps=6 "output_dir=$(in_folder sft)" "$@"
"$python" -m runner rl_method=reward train.max_steps=10 "init_from=$(in_folder sft)" "output_dir=$(in_folder reward)" "$@"
"$python" -m runner rl_method=grpo train.max_steps=12 train.batch_size=4 train.lr=1e-4 \
    rl_method.max_completion_length=32 rl_method.num_generations_eval=2 rl_method.beta=0.02 \
    "rl_method.rewards=['$(in_folder reward)']" "init_from=$(in_folder sft)" "output_dir=$(in_folder grpo)" "$@"
