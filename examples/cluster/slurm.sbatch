#!/bin/bash
# Ten Slurm tasks share one job. From the folder that holds in/, with shardrun on the PATH: sbatch slurm.sbatch
# Submit it again to continue.
#SBATCH --job-name=shardrun
#SBATCH --array=0-9
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue

# The last three tasks stay to the end, in case another dies. The rest give their GPUs back as soon as they can.
if ((SLURM_ARRAY_TASK_ID <= SLURM_ARRAY_TASK_MAX - 3)); then
    export SHARDRUN_NO_WAIT=1
fi

# With exec, the scheduler's signals reach shardrun.
exec shardrun --max-time 3h55m in/ out/
