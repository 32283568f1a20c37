# Cosmology: one file a step, and steps of a few milliseconds.
workload:
  model: {name: cosmoflow}
  dataset:
    data_folder: data/cosmoflow
    format: tfrecord
    num_files_train: 524_288
    num_samples_per_file: 1
    record_length_bytes: 2_828_486
    record_length_bytes_stdev: 71_311
  reader:
    data_loader: tensorflow
    batch_size: 1
    read_threads: 4
    file_shuffle: seed
    sample_shuffle: seed
  train: {epochs: 5}
  metric: {au: 0.70}
accelerators:
  a100:
    source: caa90c9c7d6a543de815222fff834a846823f922
    workload:
      train.computation_time: 0.00551
  h100:
    source: caa90c9c7d6a543de815222fff834a846823f922
    workload:
      train.computation_time: 0.0035
