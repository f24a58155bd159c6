// A request line becomes a job, with its operands on the GPU. runner/worker.py describes the fields.
#pragma once

#include <climits>
#include <sstream>

#include "memory.cuh"

namespace gemmrepro {

// In the order of `Format`.
inline const std::vector<std::string> format_names = {
    "fp64", "fp32", "fp16", "bf16", "e4m3", "e5m2", "int8", "uint8", "int16", "int32", "int64", "complex64",
    "complex128", "e2m1", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e4m3ieee", "e3m4", "e8m0", "e3m2", "e2m3", "int2",
    "uint2", "int4", "uint4",
};

inline std::map<std::string, Input> loaded_inputs;  // by operand

inline const bool hunting = getenv("GEMMREPRO_HUNTING");
// Comparing the inputs after a call costs a copy of each, which a library's long sweep is spared.
inline bool inputs_are_checked = hunting;

// For when a kernel may have written where it should not.
inline void forget_inputs() {
    for (auto& [name, input] : loaded_inputs) input.forget();
}

inline std::vector<std::string> split_at(char separator, const std::string& text) {
    std::vector<std::string> parts;
    std::istringstream stream(text);
    for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
    return parts;
}

// Every field of the line is among its `options`.
class Request : public Job {
  public:
    explicit Request(const std::string& line) : Job{} {
        for (const std::string& field : split_at('\t', line))
            options[field.substr(0, field.find('='))] = field.substr(field.find('=') + 1);
        m = integer("m"), n = integer("n"), k = integer("k");
        batch = has("batch") ? integer("batch") : 1;
        dtype = format("dtype"), b_dtype = format("b.dtype"), out_dtype = format("out_dtype");
        activation = has("activation") ? options.at("activation").c_str() : "";
        groups = integer("group_ends.shape"), groups_cut = text("groups_cut")[0];
        load_operands();
        if (std::max({m, n, k, batch, a.row_stride, a.column_stride, b.row_stride, b.column_stride}) > INT_MAX)
            throw Unsupported("a size or stride is past 2^31 - 1");
        for (auto key :
             {"a", "dtype", "batch", "m", "k", "a.batch_stride", "a.row_stride", "a.column_stride", "a.offset"})
            identity_of_a += text(key) + '\t';
        int64_t bytes = size_of(out_dtype);
        for (int64_t size : integers("out.shape")) bytes *= size;
        out = buffer_named("out").fill(bytes, nan_byte);
        reserve_workspace(integer("workspace"));
    }

    Request(const Request&) = delete;  // it points into itself

    // A kernel may use `c` as its scratch space, since libraries often write the output over that.
    size_t changed_input_bytes() const {
        size_t changed = 0;
        for (const std::string& name : split_at(',', text("tensors")))
            if (name != "c") changed += loaded_inputs.at(name).changed_bytes();
        return changed;
    }

  private:
    void load_operands() {
        named = &by_name_;
        for (const std::string& name : split_at(',', text("numbers"))) by_name_.numbers[name] = real(name);
        for (const std::string& name : split_at(',', text("tensors")))
            if (name != "a" && name != "b") by_name_.tensors[name] = load_tensor(name);
        a = load_factor("a"), b = load_factor("b");

        // These operands also have fields of their own, where they have the form that `Call` describes.
        const bool c_is_like_out = text("c.per") == "element" && dimensions("c") == dimensions("out");
        if (c_is_like_out && tensor("c").dtype == out_dtype) c = tensor("c").data;
        const bool bias_is_one_row = text("bias.per") == "column" && dimensions("bias") == 1;
        if (bias_is_one_row && tensor("bias").dtype == out_dtype) bias = tensor("bias").data;
        alpha = real("alpha"), beta = real("beta");
        scale_a = number("scale_a", 1), scale_b = number("scale_b", 1), scale_out = number("scale_out", 1);
    }

    Operand load_factor(const std::string& name) const {
        auto field = [&](const char* key) { return integer(name + "." + key); };
        const char* data = loaded_inputs[name].load(text(name), integers(name + ".spread"));
        data += field("offset") * size_of(format(name + ".dtype"));
        const bool same_for_all_groups = groups && dimensions(name) == 2;
        return {data, same_for_all_groups ? 0 : field("batch_stride"), field("row_stride"), field("column_stride"),
                text(name + ".layout") == "row"};
    }

    NamedTensor load_tensor(const std::string& name) const {
        // Only what goes with a or b has blocks, and its name ends in that letter.
        const bool blocked = text(name + ".per") == "block";
        const auto block = blocked ? integers(std::string("block_") + name.back()) : std::vector<int64_t>{1, 1};
        const void* data = loaded_inputs[name].load(text(name));
        return dense_tensor(data, format(name + ".dtype"), integers(name + ".shape"), block);
    }

    double real(const std::string& key) const { return std::atof(text(key).c_str()); }

    std::vector<int64_t> integers(const std::string& key) const {
        std::vector<int64_t> values;
        for (const std::string& part : split_at(',', text(key))) values.push_back(std::stoll(part));
        return values;
    }

    size_t dimensions(const std::string& name) const { return integers(name + ".shape").size(); }

    Format format(const std::string& key) const {
        const auto found = std::find(format_names.begin(), format_names.end(), text(key));
        if (found == format_names.end()) throw Unsupported("`gemmrepro::Format` has no " + text(key));
        return Format(found - format_names.begin());
    }

    NamedOperands by_name_;
};

}  // namespace gemmrepro
