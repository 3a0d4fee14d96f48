# benchmill run a100 --profile profiles/lsf --default-resources queue=gpu cpus_per_task=64 gpu=8
#
# For IBM Spectrum LSF 10.1. The queue must allow exclusive jobs.
executor: cluster-generic
cluster-generic-submit-cmd: submit
cluster-generic-status-cmd: status
cluster-generic-cancel-cmd: bkill
# Jobs in the queue at once.
jobs: 32
# For a shared file system to show what another node wrote.
latency-wait: 60
