"""Read observations from files and tables in any layout. Nothing here knows the grid."""
