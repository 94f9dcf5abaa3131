// A node of MLX's graph that calls back into Python when it is evaluated. See ../node.py.

#include <stdexcept>

#include "mlx/fast_primitives.h"

namespace mx = mlx::core;

// libmlx hides CustomKernel's vtable. Defining its key function emits a copy here.
void mx::fast::CustomKernel::eval_gpu(const std::vector<array>&, std::vector<array>&) {}

namespace {

struct Memory {
  void* first_element;
  long offset;  // In bytes from the start of the allocation.
  long allocated;
  const int64_t* strides;
};

// Returns false, with `error` filled in, if the launch failed.
typedef bool (*Evaluate)(long launch, const Memory* inputs_then_outputs, char* error, long limit);

struct Description {
  Evaluate evaluate;
  long launch;
  const char* name;
  const char* source;
};

// A CustomKernel, so that mx.export_function sees the same kind of node as on a Mac.
class EmulatedKernel : public mx::fast::CustomKernel {
 public:
  EmulatedKernel(mx::Stream stream, const Description& description)
      : CustomKernel(stream, description.name, description.source, 0, {}, {}, {}, false, {}, {},
                     false, 0),
        evaluate_(description.evaluate),
        launch_(description.launch) {}

  // Runs on the thread that called mx.eval, where an exception reaches Python as it does on a Mac.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());
    std::vector<Memory> memory;
    for (mx::array input : inputs) memory.push_back(memory_of(input));
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      memory.push_back(memory_of(output));
    }
    std::string error(1 << 16, '\0');
    if (!evaluate_(launch_, memory.data(), error.data(), error.size() - 1)) {
      throw std::runtime_error(error.c_str());
    }
  }

 private:
  static Memory memory_of(mx::array& array) {
    if (!array.size()) return {nullptr, 0, 0, array.strides().data()};
    return {array.data<char>(), array.offset(), long(array.buffer_size()), array.strides().data()};
  }

  Evaluate evaluate_;
  long launch_;
};

}  // namespace

// Turns `outputs`, placeholders with the right shapes, types and stream, into the node's results.
extern "C" void attach_node(const Description* description, mx::array** inputs, long input_count,
                            mx::array** outputs, long output_count) {
  std::vector<mx::array> operands;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (long i = 0; i < input_count; i++) operands.push_back(*inputs[i]);
  for (long i = 0; i < output_count; i++) {
    shapes.push_back(outputs[i]->shape());
    dtypes.push_back(outputs[i]->dtype());
  }
  mx::Stream stream = outputs[0]->primitive().stream();
  if (stream.device != mx::Device::cpu) stream = mx::default_stream(mx::Device::cpu);
  auto node = std::make_shared<EmulatedKernel>(stream, *description);
  auto results = mx::array::make_arrays(shapes, dtypes, node, operands);
  for (long i = 0; i < output_count; i++) outputs[i]->overwrite_descriptor(results[i]);
}
