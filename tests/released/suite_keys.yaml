# The keys that a suite file of 0.2.0 may have. The suite chooses each job's folder.
jobs:
  - {name: Images, kind: find-max, share: 3, model: resnet50, accelerator_type: h100,
     max_accelerators: 4, trial_seconds: 5, max_seconds: 60, client_host_memory_in_gb: 1,
     probe: false}
  - {name: Ours, kind: find-max, config: training.yaml, batch_size: 1, step_time: 0.1}
  - {kind: training, config: training.yaml, params: {dataset.num_files_train: 8},
     num_accelerators: 2, hosts: "a,b", num_client_hosts: 2, accelerators_per_host: 1,
     bind_to: core, batch_size: 1, step_time: 0.1, client_host_memory_in_gb: 1, calibrate: true,
     probe: false}
  - {kind: checkpoint, model: llama3-70b, num_processes: 8, subset: true, num_checkpoints_write: 2,
     num_checkpoints_read: 1, probe: false, params: {checkpoint.scale: 0.00001}}
  - {kind: kvcache, model: tiny-1b, num_accelerators: 1, duration: 10s, rate: 2, capacity: 100MiB,
     memory: 1MiB, layout: vllm, concurrency: 2, prefill_rate: 1000, scale: 0.01, seed: 1}
  - {name: Replay, kind: kvcache, model: tiny-1b, num_accelerators: 1, trace: trace.jsonl,
     speedup: 2}
  - {kind: model-load, model: llama3-8b, replicas: 2, tensor_parallel: 2, strategy: files,
     concurrency: 2, scale: 0.0001, scaling: false, probe: false}
