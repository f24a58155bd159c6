// Writing a worker's reply.
#pragma once

#include <cstdint>
#include <string>

namespace gemmrepro {

inline std::string quote(const std::string& text) {
    std::string json = "\"";
    for (unsigned char each : text) {
        if (each == '"' || each == '\\') json += '\\';
        json += each < ' ' ? ' ' : each;
    }
    return json + '"';
}

// A JSON object, built field by field.
class Json {
  public:
    Json& raw(const std::string& key, const std::string& json) {
        body_ += (body_.empty() ? "" : ", ") + quote(key) + ": " + json;
        return *this;
    }
    Json& text(const std::string& key, const std::string& value) { return raw(key, quote(value)); }
    Json& integer(const std::string& key, int64_t value) { return raw(key, std::to_string(value)); }
    std::string str() const { return "{" + body_ + "}"; }

  private:
    std::string body_;
};

}  // namespace gemmrepro
