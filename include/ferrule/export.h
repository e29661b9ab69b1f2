#pragma once

#define FERRULE_API __attribute__((visibility("default")))
