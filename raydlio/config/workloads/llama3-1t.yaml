# Checkpoints of a job of 1,024 ranks.
source: caa90c9c7d6a543de815222fff834a846823f922
workload:
  model:
    name: llama_1t
    type: transformer
    num_layers: 128
    parallelism: {tensor: 8, pipeline: 64, data: 2, zero_stage: 1}
    transformer:
      vocab_size: 128_256
      hidden_size: 25_872
      ffn_hidden_size: 98_304
      num_attention_heads: 192
      num_kv_heads: 32
  workflow: {train: false, checkpoint: true}
  checkpoint:
    checkpoint_folder: checkpoints/llama_1t
    num_checkpoints_write: 10
    num_checkpoints_read: 10
    time_between_checkpoints: 5
    fsync: true
