# benchmill run a100 --profile profiles/pbs --default-resources queue=gpu cpus_per_task=64 gpu=8
#
# For OpenPBS and PBS Professional. Torque's qsub takes other options.
executor: cluster-generic
cluster-generic-submit-cmd: submit
cluster-generic-status-cmd: status
cluster-generic-cancel-cmd: qdel
# Jobs in the queue at once.
jobs: 32
# For a shared file system to show what another node wrote.
latency-wait: 60
