/* A library whose constructor and destructor call back into the program that loads it. See plugin.h. */
void in_plugin(void);

__attribute__((constructor)) static void on_load(void) { in_plugin(); }
__attribute__((destructor)) static void on_unload(void) { in_plugin(); }
