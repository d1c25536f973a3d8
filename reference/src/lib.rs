//! Weight offloading and surgery on tch and safetensors.
