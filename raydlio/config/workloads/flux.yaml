# Text to image: parquet rows of 2 MB, and long steps.
workload:
  model: {name: flux}
  dataset:
    data_folder: data/flux
    format: parquet
    num_files_train: 4_296
    num_samples_per_file: 288
    record_length_bytes: 2_164_832
    parquet:
      columns:
        - {name: t5_encodings, size: 524_328}
        - {name: clip_encodings, size: 409}
        - {name: mean, size: 8_232}
        - {name: logvar, size: 8_232}
        - {name: timestamp, size: 7}
  reader: {data_loader: pytorch, read_threads: 8, file_shuffle: seed}
  metric: {au: 0.90}
accelerators:
  b200:
    source: c25079c2400ca62c360cbf1e970295d0e2250029
    workload:
      reader.batch_size: 48
      train.computation_time: 1.35
  mi355:
    source: 0b42eb505324d197f48ea1900e2976c32ffa43ef
    workload:
      reader.batch_size: 72
      train.computation_time: 2.025
