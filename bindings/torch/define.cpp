#include "bindings/torch/define.h"

#include <list>
#include <stdexcept>

namespace ferrule::pytorch {

void define_boxed(const char* space, const std::string& schema, BoxedFunction* function) {
  static std::list<Library> libraries;  // An op is registered while its libraries live.
  const std::string name = schema.substr(0, schema.find('('));
  libraries.emplace_back(Library::Kind::FRAGMENT, space, nullptr, __FILE__, __LINE__).def(schema.c_str());
  libraries.emplace_back(Library::Kind::IMPL, space, "CompositeExplicitAutograd", __FILE__, __LINE__)
      .impl(name.c_str(), function);
}

void refuse_none(std::string_view schema, int position) {
  std::string_view op = schema.substr(0, schema.find('('));
  if (op.ends_with("_into")) op.remove_suffix(std::string_view("_into").size());
  std::string_view rest = schema.substr(0, schema.rfind(") ->"));
  for (int skipped = 0; skipped < position; ++skipped) rest.remove_prefix(rest.find(',') + 1);
  const std::string_view parameter = rest.substr(0, rest.find(','));
  throw std::invalid_argument(
      text(op, ": ", parameter.substr(parameter.rfind(' ') + 1), " must be a tensor, got None"));
}

}  // namespace ferrule::pytorch
