"""Object stores (s3://, az://, gs://): one store, over the client libraries that reach them."""
