# Checkpoints of a job of 512 ranks.
source: caa90c9c7d6a543de815222fff834a846823f922
workload:
  model:
    name: llama_405b
    type: transformer
    num_layers: 126
    parallelism: {tensor: 8, pipeline: 32, data: 2, zero_stage: 1}
    transformer:
      vocab_size: 128_256
      hidden_size: 16_384
      ffn_hidden_size: 53_248
      num_attention_heads: 128
      num_kv_heads: 8
  workflow: {train: false, checkpoint: true}
  checkpoint:
    checkpoint_folder: checkpoints/llama_405b
    num_checkpoints_write: 10
    num_checkpoints_read: 10
    time_between_checkpoints: 5
    fsync: true
