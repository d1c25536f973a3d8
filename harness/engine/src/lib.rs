//! A property-based conformance harness for model-weight offloading.
