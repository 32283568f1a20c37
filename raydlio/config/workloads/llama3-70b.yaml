# Checkpoints of a job of 64 ranks.
source: caa90c9c7d6a543de815222fff834a846823f922
workload:
  model:
    name: llama_70b
    type: transformer
    num_layers: 80
    parallelism: {tensor: 8, pipeline: 1, data: 8, zero_stage: 3}
    transformer:
      vocab_size: 128_256
      hidden_size: 8_192
      ffn_hidden_size: 28_672
      num_attention_heads: 128
      num_kv_heads: 8
  workflow: {train: false, checkpoint: true}
  checkpoint:
    checkpoint_folder: checkpoints/llama_70b
    num_checkpoints_write: 10
    num_checkpoints_read: 10
    time_between_checkpoints: 5
    fsync: true
