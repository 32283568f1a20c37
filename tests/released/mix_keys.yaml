# Every key that a mix file of 0.2.0 may have.
jobs:
  - {name: preset, kind: training, start: 30s, model: resnet50, accelerator_type: h100,
     params: {train.epochs: 1}, data_dir: "null://", num_accelerators: 2, hosts: "a,b",
     num_client_hosts: 2, accelerators_per_host: 1, bind_to: core, client_host_memory_in_gb: 1,
     calibrate: true, probe: false}
  - {name: file, kind: training, config: training.yaml, data_dir: "null://", num_accelerators: 1,
     batch_size: 1, step_time: 0.1, checkpoint_folder: saved}
  - {name: loader, kind: training, config: training.yaml, loader: "my_loader.py:batches", steps: 3,
     step_time: 0.1, num_accelerators: 1}
  - {kind: checkpoint, start: 0, model: llama3-70b, checkpoint_folder: saved, num_processes: 8,
     subset: true, num_checkpoints_write: 2, num_checkpoints_read: 1, probe: false,
     params: {checkpoint.scale: 0.00001}}
  - {kind: kvcache, start: 5m, model: tiny-1b, cache_dir: cache, num_accelerators: 1, duration: 10s,
     rate: 2, capacity: 1GiB, memory: 1MiB, layout: vllm, concurrency: 2, prefill_rate: 1000,
     scale: 0.01, seed: 1}
  - {name: replay, kind: kvcache, model: tiny-1b, cache_dir: cache, num_accelerators: 1,
     trace: trace.jsonl, speedup: 2}
  - {kind: model-load, model: llama3-8b, model_dir: model, replicas: 2, tensor_parallel: 2,
     strategy: files, concurrency: 2, scale: 0.0001, keep: true, scaling: false, probe: false}
